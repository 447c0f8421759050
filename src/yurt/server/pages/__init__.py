"""The dashboard: pages made on the server, which load nothing from anywhere else."""

from yurt.server.pages import frame, logs, pools, runs, sizes

routes = [route for each in (frame, runs, logs, sizes, pools) for route in each.routes]
