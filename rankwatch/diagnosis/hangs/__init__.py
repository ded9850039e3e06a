"""Why a job stands still: who waits, for whom, and what that rank is doing instead."""
