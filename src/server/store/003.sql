-- A link ends with the sign-in that made it. Null on stdio, and for an older link, which ends with its client's last.
ALTER TABLE links ADD COLUMN grant_id INTEGER;
-- For an upload: the version of the file that was there when the link was made.
ALTER TABLE links ADD COLUMN replaces TEXT;

-- The scopes that the owner has refused a client, or taken from it. They start unticked at its next sign-in.
ALTER TABLE clients ADD COLUMN withheld TEXT NOT NULL DEFAULT '';
WITH scope (name, wider) AS (
    VALUES ('host', 'host'), ('sandbox', 'host'), ('git', 'github'), ('github', 'github'),
           ('prod:read', 'prod:write'), ('prod:write', 'prod:write')
)
UPDATE clients SET withheld = coalesce((
    SELECT group_concat(scope.name, ' ') FROM scope, grants
    WHERE grants.id = (SELECT max(id) FROM grants WHERE client = clients.id)
      AND instr(' ' || asked || ' ', ' ' || scope.name || ' ') + instr(' ' || asked || ' ', ' ' || wider || ' ') > 0
      AND instr(' ' || scopes || ' ', ' ' || scope.name || ' ') + instr(' ' || scopes || ' ', ' ' || wider || ' ') = 0
), '');

-- What jobs were given to run, where a call's record has only a part of that.
CREATE TABLE inputs (
    position INTEGER PRIMARY KEY, -- the bytes of all texts so far, this one included
    hash BLOB NOT NULL,           -- of the text. The call's record has it too
    job TEXT,                     -- for what was typed into a job
    time_ms INTEGER NOT NULL,
    text TEXT NOT NULL,           -- a JSON object
    failure TEXT                  -- for what was typed into a job: why its call failed
);
CREATE INDEX inputs_by_hash ON inputs (hash);
CREATE INDEX inputs_by_job ON inputs (job) WHERE job IS NOT NULL;

-- How long each sandbox has gone unused while a server ran. Only kept under sandboxes.max_age_days.
CREATE TABLE unused (
    sandbox TEXT PRIMARY KEY,     -- its id
    last_use INTEGER NOT NULL,    -- the use from which the count starts
    seconds INTEGER NOT NULL,
    counted INTEGER NOT NULL      -- when seconds was last raised
) WITHOUT ROWID;
