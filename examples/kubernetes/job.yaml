# Four workers of one rank each. After a failure the launcher starts again, and the runner resumes from the claim "runs".
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: fjax-train
spec:
  mpiImplementation: MPICH
  slotsPerWorker: 1
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    backoffLimit: 5
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: registry.example.com/fjax-train
              command: [mpiexec, -n, "4", -genv, FJAX_LOGDIR, /runs/run1, python, examples/distributed.py]
    Worker:
      replicas: 4
      template:
        spec:
          containers:
            - name: worker
              image: registry.example.com/fjax-train
              resources:
                limits: {cpu: "8", memory: 8Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: runs}
