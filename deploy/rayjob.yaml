# Two GPU pods with a stage each, and a head with the front end. Needs KubeRay 1.6 or later.
# Push the image of deploy/Dockerfile, name it below, and then:
#   kubectl create secret generic strata --from-literal=api-key=KEY
#   kubectl apply -f deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: strata
spec:
  entrypoint: strata serve unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_XL --devices 0,1 --host 0.0.0.0
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "90"
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # as in the image
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # no stage goes here
        object-store-memory: "268435456"
      template:
        metadata:
          labels:
            app: strata-front-end
        spec:
          containers:
            - name: ray-head
              image: &image registry.example.com/strata:latest
              env:
                - name: STRATA_API_KEY
                  valueFrom:
                    secretKeyRef: { name: strata, key: api-key }
              resources:
                limits: { cpu: "4", memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          object-store-memory: "268435456"
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                env:
                  - name: RAY_memory_monitor_refresh_ms # it would kill a stage that fills RAM as planned
                    value: "0"
                resources:
                  limits: { cpu: "12", memory: 48Gi, nvidia.com/gpu: "1" }
---
apiVersion: v1
kind: Service
metadata:
  name: strata
spec:
  selector:
    app: strata-front-end
  ports:
    - name: http
      port: 8080
