apiVersion: v1
kind: ConfigMap
metadata:
  name: sunny
data:
  style.css: "body { background: gold }"
---
apiVersion: example.com/v1
kind: WebPage
metadata:
  name: hello
spec:
  html: <link rel="stylesheet" href="style.css"><h1>Hello from YAML</h1>
  theme: sunny
  replicas: 2
  exposed: true
