"""What a run does, validated once, whether it comes from a TOML file, the command line or Python."""
