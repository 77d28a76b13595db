"""Settings, the job plan, the run folder and execution."""
