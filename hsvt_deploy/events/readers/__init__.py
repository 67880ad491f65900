"""One module for each format of recording. `events.formats` chooses among them."""
