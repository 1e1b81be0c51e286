global:
  # A direct alert expires after this unless it is sent again. Keep it above alerts.resend_seconds (60).
  resolve_timeout: 5m

route:
  receiver: tickets
  # A rule's alert and the direct alert of the same name and run arrive as one message.
  group_by: [alertname, run]
  # A direct alert fires for at least alerts.hold_seconds (60). Keep both of these below that.
  group_wait: 10s
  group_interval: 30s
  repeat_interval: 12h
  routes:
    - receiver: pages
      matchers: ['severity="page"']
      group_wait: 0s
      repeat_interval: 4h

inhibit_rules:
  # Once a run has given up or vanished, its other alerts are muted.
  - source_matchers: ['alertname=~"EvenkeelGaveUp|EvenkeelVanished"']
    target_matchers: ['alertname!~"EvenkeelGaveUp|EvenkeelVanished"']
    equal: [run, instance]

# These receivers notify nobody until you add an integration, such as:
#   webhook_configs: [{url: "http://127.0.0.1:5001/", send_resolved: true}]
receivers:
  - name: pages
  - name: tickets
