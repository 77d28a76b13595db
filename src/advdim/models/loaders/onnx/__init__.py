"""ONNX graphs. ONNX Runtime gives every score that counts; a converted twin gives the gradient."""
