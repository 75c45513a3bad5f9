"""The widgets that all views and dialogs use."""
