"""A trained model, written as files to ship."""
