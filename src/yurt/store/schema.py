"""The database's tables, as the steps that build them. A released step is never edited."""

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE runs (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            project TEXT NOT NULL,
            workspace TEXT NOT NULL,
            file TEXT,  -- NULL for `yurt exec`
            engine TEXT NOT NULL,
            vars TEXT NOT NULL,  -- JSON: the overrides
            selection TEXT NOT NULL,  -- JSON: the jobs asked for
            status TEXT NOT NULL,
            owner TEXT NOT NULL,  -- The process that drives it
            token TEXT NOT NULL,  -- Starts the name of each of its workers
            cancel_requested INTEGER NOT NULL DEFAULT 0,
            started REAL NOT NULL,
            ended REAL
        )""",
        "CREATE INDEX runs_by_workspace ON runs (workspace, id)",
        """CREATE TABLE jobs (
            id INTEGER PRIMARY KEY,
            run INTEGER NOT NULL,
            name TEXT NOT NULL,
            fingerprint TEXT NOT NULL,
            status TEXT NOT NULL,
            reason TEXT,
            plan BLOB,  -- MessagePack: the next attempt, once a rule has shaped it
            UNIQUE (run, name)
        )""",
        """CREATE TABLE attempts (
            job INTEGER NOT NULL,
            number INTEGER NOT NULL,
            record TEXT NOT NULL,  -- JSON: an AttemptResult
            PRIMARY KEY (job, number)
        ) WITHOUT ROWID""",
        """CREATE TABLE sizes (
            project TEXT NOT NULL,
            job TEXT NOT NULL,
            history BLOB NOT NULL,  -- MessagePack
            PRIMARY KEY (project, job)
        )""",
        "CREATE INDEX runs_by_project ON runs (project, id)",
        """CREATE TABLE scalings (
            id TEXT PRIMARY KEY,
            time REAL NOT NULL,
            record TEXT NOT NULL  -- JSON
        )""",
        "CREATE INDEX scalings_by_time ON scalings (time)",
        """CREATE TABLE ledger (
            owner TEXT PRIMARY KEY,
            share TEXT NOT NULL,  -- Empty for the machine, or the worker that a nested yurt divides
            account BLOB NOT NULL  -- MessagePack
        ) WITHOUT ROWID""",
    ),
    ("CREATE INDEX runs_without_end ON runs (workspace, id) WHERE ended IS NULL",),
    (
        "ALTER TABLE runs ADD COLUMN kind TEXT NOT NULL DEFAULT 'run'",
        "UPDATE runs SET kind = 'exec' WHERE file IS NULL",
        # The run in one of whose jobs it was started.
        "ALTER TABLE runs ADD COLUMN parent INTEGER",
        "ALTER TABLE runs ADD COLUMN resumed REAL",
        "CREATE INDEX resumed_runs ON runs (workspace, resumed) WHERE resumed IS NOT NULL",
        "ALTER TABLE runs ADD COLUMN args TEXT",  # JSON: those after --
        "ALTER TABLE runs ADD COLUMN only_named INTEGER",
        "ALTER TABLE runs ADD COLUMN cluster TEXT",  # Where its jobs are, if they outlive yurt.
        "ALTER TABLE jobs ADD COLUMN cache_hit TEXT",  # The entry's key.
        "ALTER TABLE jobs ADD COLUMN cache_miss TEXT",
        "ALTER TABLE jobs ADD COLUMN allowed_failure INTEGER",
        "ALTER TABLE jobs ADD COLUMN needs TEXT",  # JSON: the jobs and matrices that it waits for.
        "ALTER TABLE jobs ADD COLUMN ready REAL",  # When those had ended.
        "ALTER TABLE jobs ADD COLUMN turn TEXT",  # JSON: a Turn
        "ALTER TABLE jobs ADD COLUMN last_wait TEXT",  # JSON: a LastWait
        "ALTER TABLE runs ADD COLUMN counts TEXT",  # JSON: its jobs by status, once it has ended.
        "ALTER TABLE runs ADD COLUMN killed INTEGER",  # Its yurt process died.
        "CREATE INDEX runs_by_status ON runs (status, id)",
        "CREATE INDEX runs_by_project_and_status ON runs (project, status, id)",
        "CREATE INDEX runs_by_start ON runs (started)",
        "CREATE INDEX jobs_by_run ON jobs (run)",
        "CREATE INDEX jobs_by_status ON jobs (status, run)",
        "CREATE INDEX jobs_by_name ON jobs (name, run)",
        "CREATE TABLE usage (run INTEGER PRIMARY KEY, trace BLOB NOT NULL)",  # MessagePack
        # The engine and project of a pool, or empty for a Nomad group. NULL where it is not known.
        "ALTER TABLE scalings ADD COLUMN scope TEXT",
        """CREATE TABLE events (
            scope TEXT NOT NULL,
            subject TEXT NOT NULL,  -- A pool or a Nomad group; empty for every pool of the scope
            time REAL NOT NULL,
            kind TEXT NOT NULL,
            text TEXT NOT NULL,
            UNIQUE (scope, subject, time, kind)
        )""",
        "CREATE INDEX events_by_time ON events (time)",
        """CREATE TABLE readings (
            scope TEXT NOT NULL,
            subject TEXT NOT NULL,
            time REAL NOT NULL,
            expires REAL NOT NULL,
            record BLOB NOT NULL,  -- MessagePack
            PRIMARY KEY (scope, subject, time)
        ) WITHOUT ROWID""",
        "CREATE INDEX readings_by_expiry ON readings (expires)",
    ),
)
