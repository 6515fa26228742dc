apiVersion: example.com/v1
kind: Tomcat
metadata:
  name: shop
spec:
  version: 11
  replicas: 2
---
apiVersion: example.com/v1
kind: Webapp
metadata:
  name: sample
spec:
  tomcat: shop
  url: https://tomcat.apache.org/tomcat-11.0-doc/appdev/sample/sample.war
  contextPath: sample
