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
    ),
)
