# A database with an init container and a sidecar, and a web server.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
  namespace: shop
spec:
  replicas: 2
  template:
    metadata:
      annotations:
        numa.bayplan: single-numa-node
    spec:
      initContainers:
        - name: migrate
          image: db:16
          resources:
            limits: {cpu: 2, memory: 1Gi}
        - name: proxy
          image: proxy:1
          restartPolicy: Always
          resources:
            limits: {cpu: 250m, memory: 128Mi}
      containers:
        - name: db
          image: db:16
          resources:
            limits:
              cpu: "4"
              memory: 8Gi
---
apiVersion: v1
kind: Service
metadata:
  name: db
---
apiVersion: v1
kind: Pod
metadata:
  name: web
  namespace: shop
spec:
  containers:
    - name: web
      image: web:3
      resources:
        requests:
          cpu: 0.5
