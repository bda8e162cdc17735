"""Runs functions in processes of their own, side by side where the GPU has room."""
