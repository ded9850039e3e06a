"""The fleet's tables and access rules. A released version is never edited: add a migration."""

from typing import TYPE_CHECKING

from rankwatch.model.errors import BadRequest
from rankwatch.model.messages import msg

if TYPE_CHECKING:
    from rankwatch.fleet.database import Database

MAX_PART = 1 << 20
ROLES = ("rankwatch_node", "rankwatch_any_node", "rankwatch_reader", "rankwatch_admin")
_LOCK = 0x726B7763  # "rkwc"

# Entry N takes the schema from version N to N + 1.
MIGRATIONS = [
    f"""
    CREATE SCHEMA rankwatch;
    SET LOCAL search_path = rankwatch;
    CREATE TABLE settings (version integer NOT NULL, keep_days integer NOT NULL);
    INSERT INTO settings VALUES (0, 90);

    CREATE TABLE nodes (
        host text COLLATE "C" PRIMARY KEY CHECK (length(host) <= 255),
        cursor text CHECK (length(cursor) <= 64),
        seen timestamptz NOT NULL DEFAULT now(),
        complete_at timestamptz,  -- when it last had nothing more to ship
        next_within interval,  -- null if it does not report regularly
        addresses text[] NOT NULL DEFAULT '{{}}' CHECK (pg_column_size(addresses) <= 8192)
    ) WITH (fillfactor = 50);

    CREATE TABLE parts (
        host text COLLATE "C" NOT NULL,
        job text COLLATE "C" NOT NULL,
        store text NOT NULL,
        owner text COLLATE "C" NOT NULL,
        -- Row security keeps an index on an array from being used, so these two lead to `names`.
        own_name text COLLATE "C",
        group_name text COLLATE "C",
        names text[] NOT NULL,
        kind text COLLATE "C" NOT NULL,  -- equal in all parts of one job
        slurm_job text,
        program text NOT NULL,
        ranks integer NOT NULL,
        world_size integer NOT NULL,
        is_first boolean NOT NULL,  -- it has rank 0, or the whole job
        final boolean NOT NULL,
        started timestamptz NOT NULL,
        trouble timestamptz,  -- its failure, or the start of its stall
        until timestamptz NOT NULL,  -- its last exit, or when it was shipped
        received timestamptz NOT NULL DEFAULT now(),
        fault text,
        fault_summary text,
        gpu text,
        clock_ahead float8 NOT NULL,
        clock_uncertainty float8 NOT NULL,
        body bytea NOT NULL CHECK (length(body) <= {MAX_PART}),
        PRIMARY KEY (job, host),
        CHECK (length(concat(job, store, owner, names, program, fault, fault_summary, gpu)) < 8192)
    );
    ALTER TABLE parts ALTER body SET STORAGE EXTERNAL;
    CREATE INDEX ON parts (own_name) WHERE own_name IS NOT NULL;
    CREATE INDEX ON parts (group_name) WHERE group_name IS NOT NULL;
    CREATE INDEX ON parts (kind, until) WHERE ranks < world_size;
    CREATE INDEX ON parts (owner, started) WHERE is_first;
    CREATE INDEX ON parts (started) WHERE is_first;
    CREATE INDEX ON parts (host, started);
    CREATE INDEX ON parts (host) WHERE NOT final;
    CREATE INDEX ON parts (trouble) WHERE fault IS NOT NULL;
    CREATE INDEX ON parts (received);

    ALTER TABLE nodes ENABLE ROW LEVEL SECURITY;
    ALTER TABLE parts ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON nodes TO rankwatch_node USING (host = current_user::text);
    CREATE POLICY own ON parts TO rankwatch_node USING (host = current_user::text);
    CREATE POLICY shared ON nodes TO rankwatch_any_node USING (true);
    CREATE POLICY shared ON parts TO rankwatch_any_node USING (true);
    CREATE POLICY reader ON nodes FOR SELECT TO rankwatch_reader, rankwatch_admin USING (true);
    CREATE POLICY reader ON parts FOR SELECT TO rankwatch_reader USING (owner = ANY (ARRAY(
        SELECT rolname::text FROM pg_roles WHERE pg_has_role(oid, 'MEMBER')
    )));
    CREATE POLICY admin ON parts FOR SELECT TO rankwatch_admin USING (true);

    -- It runs with its owner's rights, since a node's faults are weighed against other nodes'.
    CREATE VIEW faults WITH (security_barrier) AS
    WITH every AS (
        SELECT host, job, owner, program, fault, fault_summary, gpu, trouble FROM parts
        WHERE fault IS NOT NULL AND trouble > now() - interval '28 days'
    ), spread AS (
        SELECT owner, program, fault, count(DISTINCT host) AS hosts FROM every GROUP BY 1, 2, 3
    )
    SELECT host, job, owner, fault, fault_summary, gpu, trouble, hosts
    FROM every JOIN spread USING (owner, program, fault)
    WHERE host = current_user::text
        OR pg_has_role('rankwatch_admin', 'MEMBER')
        OR pg_has_role('rankwatch_any_node', 'MEMBER')
        OR NOT row_security_active('rankwatch.parts');

    CREATE FUNCTION remove_expired() RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = rankwatch, pg_temp AS $$
        DELETE FROM parts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM parts
            WHERE received < (SELECT now() - keep_days * interval '1 day' FROM settings)
            LIMIT 5000 FOR UPDATE SKIP LOCKED
        ));
        DELETE FROM nodes WHERE seen < (SELECT now() - keep_days * interval '1 day' FROM settings);
    $$;

    REVOKE ALL ON FUNCTION remove_expired FROM PUBLIC;
    GRANT USAGE ON SCHEMA rankwatch TO {", ".join(ROLES)};
    GRANT SELECT ON settings, nodes TO {", ".join(ROLES)};
    GRANT SELECT ON parts TO rankwatch_reader, rankwatch_admin;
    GRANT SELECT ON faults TO rankwatch_node, rankwatch_any_node, rankwatch_admin;
    GRANT INSERT, UPDATE ON nodes TO rankwatch_node, rankwatch_any_node;
    GRANT INSERT, DELETE, SELECT (host, job, store, final, started) ON parts
        TO rankwatch_node, rankwatch_any_node;
    GRANT EXECUTE ON FUNCTION remove_expired TO rankwatch_node, rankwatch_any_node;
    """,
]
VERSION = len(MIGRATIONS)


def migrate(database: "Database", keep_days: int | None) -> int:
    """Create the schema or bring it up to date. Return the version that it had."""
    with database.transaction():
        database.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        _refuse_newer(earlier := version_of(database))
        existing = {name for (name,) in database.execute("SELECT rolname FROM pg_roles")}
        for role in set(ROLES) - existing:
            database.execute(f"CREATE ROLE {role} NOLOGIN")
        for statements in MIGRATIONS[earlier:]:
            database.execute(statements)
        database.execute(
            "UPDATE rankwatch.settings SET version = %s, keep_days = coalesce(%s, keep_days)",
            [VERSION, keep_days],
        )
    return earlier


def check(database: "Database") -> None:
    """Raise BadRequest unless the schema is the one that this release uses."""
    _refuse_newer(version := version_of(database))
    if not version:
        raise BadRequest(msg("the fleet's database has no schema yet; run `rankwatch fleet init`"))
    if version < VERSION:
        raise BadRequest(
            msg(
                "the fleet's schema is version {version}; run `rankwatch fleet init`",
                version=version,
            )
        )


def version_of(database: "Database") -> int:
    if not database.execute("SELECT FROM pg_namespace WHERE nspname = 'rankwatch'").rowcount:
        return 0
    ((version,),) = database.execute("SELECT version FROM rankwatch.settings")
    return int(version)


def _refuse_newer(version: int) -> None:
    if version > VERSION:
        raise BadRequest(
            msg(
                "the fleet's schema is version {version}, and this rankwatch knows up to "
                "{newest}; upgrade rankwatch",
                version=version,
                newest=VERSION,
            )
        )
