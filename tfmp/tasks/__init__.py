"""What a run trains: each task owns its weights, its batches and its loss."""
