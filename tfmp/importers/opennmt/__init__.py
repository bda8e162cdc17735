"""Turns an OpenNMT-tf run into a run directory."""
