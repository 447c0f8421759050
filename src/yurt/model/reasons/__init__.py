"""Why a job waits, what follows its failure, and why it ended. All are worded in this folder."""
