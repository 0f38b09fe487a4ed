-- One text serves SQLite and PostgreSQL: SQLite takes BYTEA, and keeps a blob as it is given.
-- Every `body`, `spec` and `state` is the JSON of a type in `model`; an event's is its protobuf.

-- Bumped by each new leader, and checked in each of its transactions.
CREATE TABLE leader (epoch BIGINT NOT NULL, address TEXT NOT NULL, http_address TEXT NOT NULL);
INSERT INTO leader VALUES (0, '', '');

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    idempotency_key TEXT NOT NULL,
    plan_key TEXT NOT NULL,
    -- The sequence number of its first event, which orders runs whatever the clock does.
    serial BIGINT NOT NULL,
    spec TEXT NOT NULL
);
CREATE UNIQUE INDEX runs_by_idempotency_key ON runs (project, idempotency_key) WHERE idempotency_key <> '';
CREATE INDEX runs_by_plan_key ON runs (plan_key, serial) WHERE plan_key <> '';
CREATE INDEX runs_by_serial ON runs (serial);

-- Apart from `runs`, so that a change does not rewrite the specification.
CREATE TABLE run_states (
    run TEXT PRIMARY KEY,
    -- When it last needed to be in memory; zero while it does.
    closed_at BIGINT NOT NULL,
    state TEXT NOT NULL
);
CREATE INDEX run_states_by_closed_at ON run_states (closed_at);

-- Steps, attempts and moves of the head, by position.
CREATE TABLE run_parts (
    run TEXT NOT NULL,
    kind TEXT NOT NULL,
    position BIGINT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (run, kind, position)
);

-- Nodes, parked accounts, budgets, daily spend, tokens, the CA and webhook cursors.
CREATE TABLE records (kind TEXT NOT NULL, key TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (kind, key));

CREATE TABLE events (sequence BIGINT PRIMARY KEY, at BIGINT NOT NULL, run TEXT NOT NULL, body BYTEA NOT NULL);
CREATE INDEX events_by_run ON events (run, sequence);

CREATE TABLE ledger (
    -- The attempt's start and its id, so that keys sort by time.
    key TEXT PRIMARY KEY,
    run TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX ledger_by_run ON ledger (run, key);

CREATE TABLE sessions (
    project TEXT NOT NULL,
    id TEXT NOT NULL,
    run TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (project, id)
);
CREATE INDEX sessions_by_run ON sessions (run);

CREATE TABLE blob_uses (run TEXT NOT NULL, project TEXT NOT NULL, sha256 TEXT NOT NULL, PRIMARY KEY (run, sha256));
CREATE INDEX blob_uses_by_blob ON blob_uses (project, sha256);

-- PostgreSQL only. With SQLite, blobs are files beside the database.
CREATE TABLE blobs (
    upload TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    -- Empty until the last chunk is in.
    sha256 TEXT NOT NULL,
    size BIGINT NOT NULL,
    stored_at BIGINT NOT NULL
);
CREATE INDEX blobs_by_digest ON blobs (project, sha256);
CREATE TABLE blob_chunks (upload TEXT NOT NULL, position BIGINT NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (upload, position));
