"""One module for each way of observing. Each turns what it sees into `model.events`."""
