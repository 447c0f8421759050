# Each job of the matrix gets an empty PostgreSQL of its own.
#
#   apt install postgresql && yurt run plain
#   yurt run in-image        # needs Podman or Docker
vars:
  image: postgres:17

x-test: &test
  matrix: {suite: [orders, users, billing]}
  cpu: 0.5
  run: |
    export PGHOST=$YURT_SERVICE_DB_HOST PGPORT=$YURT_SERVICE_DB_PORT_SQL PGUSER=postgres
    psql -qc "create table suites as select '$MATRIX_SUITE' as name"
    psql -Atc 'select name from suites'

jobs:
  plain:
    <<: *test
    services:
      db:
        run: ./start-postgres
        memory: 128MB
        ports: [sql]
        ready: {command: 'pg_isready -h 127.0.0.1 -p "$YURT_PORT_SQL"'}

  in-image:
    <<: *test
    services:
      db:
        image: ${{ vars.image }}
        env: {POSTGRES_HOST_AUTH_METHOD: trust, POSTGRES_DB: shop}
        memory: 128MB
        ports: {sql: 5432}
        ready: {command: pg_isready -h 127.0.0.1}  # It listens before it takes queries.
