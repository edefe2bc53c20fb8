"""Everything around the step: where a run starts, its optimiser, its log and its checkpoints."""
