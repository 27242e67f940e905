"""The web UI, built on Gradio, for trying the models."""
