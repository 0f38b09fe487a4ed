//! Remuda's node agent: workspaces and supervised provider turns.
