"""The scheduler actor's logic, without Ray: it queues requests, places them in slots and plans their cache reuse."""
