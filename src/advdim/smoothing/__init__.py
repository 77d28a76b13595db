"""Randomized smoothing (Cohen, Rosenfeld and Kolter, 2019): certificates, and attacks on the vote."""
