# Two servers in Sherpa's place, one of which leads. yurt must be installed on the nodes.
#
#   nomad var put nomad/jobs/autoscaler token=SECRET
#   nomad job run yurt.nomad.hcl

variable "yurt" {
  default = "/usr/local/bin/yurt"
}

job "autoscaler" {
  group "server" {
    count = 2

    network {
      port "http" {}
    }

    service {
      name     = "yurt"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/v1/system/health"
        interval = "5s"
        timeout  = "2s"
      }
    }

    task "yurt" {
      driver = "raw_exec"

      config {
        command = var.yurt
        args = [
          "serve", "--engine=nomad", "--listen=${NOMAD_ADDR_http}",
          "--autoscaler-enabled", "--policy-engine-nomad-meta-enabled",
        ]
      }

      env {
        YURT_STATE_DIR = "${NOMAD_ALLOC_DIR}/data"
      }

      # With ACLs, add NOMAD_TOKEN in the same way.
      template {
        destination = "secrets/environment"
        env         = true
        data        = "{{ with nomadVar \"nomad/jobs/autoscaler\" }}YURT_TOKEN={{ .token }}{{ end }}"
      }

      resources {
        memory = 256
      }
    }
  }
}
