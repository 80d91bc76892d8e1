-- The jobs that calls have started, in workspaces and on production. Those that have ended are kept for a while.
CREATE TABLE jobs (
    call INTEGER PRIMARY KEY,    -- its record in the audit trail
    name TEXT NOT NULL UNIQUE,
    gateway TEXT,                -- null in a workspace
    client TEXT NOT NULL,
    status TEXT NOT NULL,        -- as last seen
    output TEXT                  -- in a sandbox: its end, which outlasts the sandbox
);
CREATE INDEX open_jobs ON jobs (call) WHERE status IN ('running', 'pending_approval');

CREATE INDEX job_endings ON audit (detail ->> 'job') WHERE event = 'job';

ALTER TABLE clients ADD COLUMN last_active INTEGER;
UPDATE clients SET last_active = calls.latest
FROM (SELECT client, max(time_ms) / 1000 AS latest FROM audit WHERE event = 'call' GROUP BY client) AS calls
WHERE calls.client = clients.id;
