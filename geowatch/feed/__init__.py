"""Users' files of events: `reader.read_events` reads them, `publisher.publish` sends them."""
