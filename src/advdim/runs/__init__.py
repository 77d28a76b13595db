"""The run folder: its format, who may write to it, and the gate that judges its rows."""
