apiVersion: example.com/v1
kind: Database
metadata:
  name: orders
spec:
  encoding: UTF8
  deletionPolicy: Delete
