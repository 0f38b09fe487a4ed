# Runs a plan every night, on a fleet that the chart installed as `remuda` in the namespace `remuda`.
# Nodes fetch the repository and push the branch, so their pool needs `repositories` and `git` credentials.
#
#   kubectl -n remuda exec remuda-controller-0 -- remuda token create nightly --role submitter
#   kubectl -n remuda create secret generic nightly-token --from-file=token=FILE_WITH_THAT_TOKEN
#   kubectl -n remuda apply -f cronjob.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: nightly-plan
data:
  nightly.md: |
    # Nightly upkeep

    ## Upkeep

    1. Update the dependencies that have a new patch release, and fix whatever that breaks.
    2. Fix the linter's warnings.
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 3
      # Longer than --deadline, which is what ends the run: it would go on without this pod.
      activeDeadlineSeconds: 25200
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: submit
              # Its entrypoint is `remuda`.
              image: REGISTRY/remuda-controller:0.1.0
              args:
                - run
                - /etc/nightly/plan/nightly.md
                - --repo=https://git.example.com/acme/app.git
                - --provider=claude
                - --check=make test
                - --budget=20
                # Nobody is there to raise the budget of a paused run.
                - --on-budget=fail
                - --deadline=6h
                # Without this, the second night would find the plan done.
                - --fresh
                # Each night's Job has its own name. A pod that replaces another follows the same run.
                - --key=$(JOB_NAME)
                - --branch=remuda/$(JOB_NAME)
                - --push
              env:
                - name: JOB_NAME
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/job-name']
                - {name: REMUDA_CONTROLLER, value: "https://remuda.remuda.svc:7420"}
                - {name: REMUDA_TOKEN_FILE, value: /etc/nightly/token/token}
                - {name: REMUDA_CA, value: /etc/nightly/tls/ca.crt}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: 10m, memory: 32Mi}
                limits: {memory: 256Mi}
              volumeMounts:
                - {name: plan, mountPath: /etc/nightly/plan, readOnly: true}
                - {name: token, mountPath: /etc/nightly/token, readOnly: true}
                - {name: tls, mountPath: /etc/nightly/tls, readOnly: true}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: plan
              configMap: {name: nightly-plan}
            - name: token
              secret: {secretName: nightly-token, defaultMode: 0440}
            - name: tls
              # Only the CA's certificate: this Secret also holds the controller's key.
              secret:
                secretName: remuda-tls
                items: [{key: ca.crt, path: ca.crt}]
            - name: tmp
              emptyDir: {}
