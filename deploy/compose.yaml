# docs/containers.md gives the reason for each security option.
name: mcp-sandbox
services:
  server:
    build:
      context: ..
      dockerfile: Containerfile
    image: mcp-sandbox
    restart: unless-stopped
    ports: ["127.0.0.1:8750:8750"]
    volumes:
      - data:/data
      # - ./config.toml:/etc/mcp-sandbox/config.toml:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt:
      - no-new-privileges=true
      - seccomp=unconfined
      - apparmor=unconfined
      - systempaths=unconfined
    # A sandbox has no limits of its own here, so these are all that there are.
    mem_limit: 4g
    pids_limit: 4096
volumes:
  data:
