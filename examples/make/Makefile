# Each recipe gets a worker of its own size, which is learned under the target's name.
# However high -j is, no more of them run at once than fit.
YURT = yurt exec --name $@ --memory 20MB --memory-max 1GB --

all: small.out large.out

small.out:
	$(YURT) dd if=/dev/zero of=$@ bs=1M count=1 status=none

large.out:
	$(YURT) dd if=/dev/zero of=$@ bs=50M count=1 status=none
