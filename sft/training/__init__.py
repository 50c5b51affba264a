"""The model, the trainer, and stepping aside for the engine."""
