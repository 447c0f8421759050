"""All that replaces Sherpa and the Nomad Autoscaler."""
