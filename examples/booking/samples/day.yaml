apiVersion: v1
kind: ConfigMap
metadata:
  name: attic
---
apiVersion: example.com/v1alpha1
kind: Booking
metadata:
  name: standup
spec:
  room: attic
  start: 9
  hours: 1
---
apiVersion: example.com/v1
kind: Booking
metadata:
  name: review
spec:
  room: attic
  from: 10
  until: 12
