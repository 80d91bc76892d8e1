-- Times are seconds since the Unix epoch. Secrets are stored as their SHA-256; the password as Argon2id.

CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE clients (
    id TEXT PRIMARY KEY,
    kind TEXT NOT NULL,          -- registered, document, manual or token
    name TEXT NOT NULL,
    redirect_uris TEXT NOT NULL, -- a JSON array
    secret_hash BLOB,
    created INTEGER NOT NULL,
    fresh_until INTEGER,         -- when a document is fetched again
    authorized INTEGER           -- when the owner last let it in; such a client is never evicted
);
CREATE INDEX unauthorized_clients ON clients (created) WHERE authorized IS NULL;

-- One consent, and all the tokens that descend from it.
CREATE TABLE grants (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    client TEXT NOT NULL REFERENCES clients ON DELETE CASCADE,
    scopes TEXT NOT NULL,
    asked TEXT NOT NULL,         -- the scopes before the owner unticked any
    revoked TEXT                 -- why
);
CREATE INDEX grants_by_client ON grants (client);

CREATE TABLE tokens (
    hash BLOB PRIMARY KEY,
    kind TEXT NOT NULL,          -- code, access or refresh
    grant_id INTEGER NOT NULL REFERENCES grants ON DELETE CASCADE,
    scopes TEXT NOT NULL,
    generation INTEGER NOT NULL, -- how many refreshes led to it
    expires INTEGER NOT NULL,
    used INTEGER,                -- when a code was exchanged or a refresh token replaced
    redirect_uri TEXT,           -- of a code
    challenge TEXT               -- of a code
);
CREATE INDEX tokens_by_grant ON tokens (grant_id, expires);

CREATE TABLE audit (
    id INTEGER PRIMARY KEY,
    time_ms INTEGER NOT NULL,
    client TEXT NOT NULL,
    event TEXT NOT NULL,
    detail TEXT NOT NULL,        -- a JSON object
    hash BLOB NOT NULL           -- of the previous hash and this record
);
CREATE TRIGGER audit_is_append_only BEFORE UPDATE ON audit
BEGIN SELECT RAISE(ABORT, 'audit records cannot be changed'); END;

CREATE TABLE links (
    hash BLOB PRIMARY KEY,
    client TEXT NOT NULL,
    sandbox TEXT,                -- null for the host workspace
    target TEXT NOT NULL,        -- JSON: a path to download or upload, or a port
    expires INTEGER NOT NULL
);
CREATE INDEX links_by_sandbox ON links (sandbox);
