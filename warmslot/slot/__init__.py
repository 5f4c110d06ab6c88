"""A slot actor's logic, without Ray: it owns one KV region and carries out the scheduler's plan on it."""
