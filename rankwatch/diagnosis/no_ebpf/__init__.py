"""What can still be said where no probe saw the signals, the writes or the connections."""
