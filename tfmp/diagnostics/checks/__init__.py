"""Gathers facts about a machine or a step, and turns them into verdicts."""
