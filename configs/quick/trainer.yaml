# The quick profile: the cpu profile's sizes on the fastest device, with a time limit for slow machines.
trainer:
  accelerator: auto
  devices: 1
  max_time: "00:00:05:00"
