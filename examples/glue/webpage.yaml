# The operator in examples/webpage, with no Rust. It needs that example's CRD: `webpage-operator crds`.
apiVersion: glue.trueup.dev/v1alpha1
kind: GlueOperator
metadata:
  name: webpage
spec:
  parent:
    apiVersion: example.com/v1
    kind: WebPage
    conditions: true

  related:
    # A page that names no theme gets an empty map. One whose theme is missing waits for it.
    - name: theme
      apiVersion: v1
      kind: ConfigMap
      resourceName: ${parent.spec.?theme}

  children:
    - name: html
      resource:
        apiVersion: v1
        kind: ConfigMap
        metadata:
          name: ${parent.metadata.name}-html
        data:
          index.html: ${parent.spec.html}
          style.css: ${theme.?data[?'style.css'].orValue('')}

    # It refers to `html`, and so comes after it.
    - name: server
      resource:
        apiVersion: apps/v1
        kind: Deployment
        metadata:
          name: ${parent.metadata.name}
        spec:
          replicas: ${parent.spec.replicas}
          selector:
            matchLabels:
              app: ${parent.metadata.name}
          template:
            metadata:
              labels:
                app: ${parent.metadata.name}
            spec:
              containers:
                - name: nginx
                  image: nginx:1.29-alpine
                  ports:
                    - containerPort: 80
                  volumeMounts:
                    - name: html
                      mountPath: /usr/share/nginx/html
              volumes:
                - name: html
                  configMap:
                    name: ${html.metadata.name}

    - name: service
      resource:
        apiVersion: v1
        kind: Service
        metadata:
          name: ${parent.metadata.name}
        spec:
          selector:
            app: ${parent.metadata.name}
          ports:
            - port: 80

    - name: ingress
      when: ${parent.spec.exposed}
      after: [server]
      resource:
        apiVersion: networking.k8s.io/v1
        kind: Ingress
        metadata:
          name: ${parent.metadata.name}
        spec:
          rules:
            - host: ${parent.metadata.name}.${parent.metadata.namespace}.example.com
              http:
                paths:
                  - path: /
                    pathType: Prefix
                    backend:
                      service:
                        name: ${parent.metadata.name}
                        port:
                          number: 80

  parentStatus:
    readyReplicas: ${server.?status.?readyReplicas.orValue(0)}
