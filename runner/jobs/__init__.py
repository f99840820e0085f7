"""Many recordings to many transcripts: the plan, the journals, and running here or on Ray."""
