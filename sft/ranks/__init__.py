"""The processes of one run on several GPUs: starting them, agreeing among them, and ending them together."""
