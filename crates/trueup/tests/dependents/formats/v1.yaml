# What trueup 0.1 stores for one primary. `$NAME` stands for a value that differs from run to run.
finalizers:
- trueup.dev/widgets-8a2e47ae0dea
- trueup.dev/widgets-8a2e47ae0dea.dependents
jobs:
- migrate-9e964da0
objects:
- appliedBy: trueup.dev/widgets-8a2e47ae0dea
  object:
    apiVersion: v1
    data:
      text: one
    kind: ConfigMap
    metadata:
      annotations:
        trueup.dev/primary: widgets/$NAMESPACE/w
        trueup.dev/stamp: '{"v":1,"installation":"test-operator/pinned","object":"//ConfigMap/$NAMESPACE/by-hand","primary":"example.com/Widget","uid":"$UID","rank":0,"removal":"reference","hash":"7e13d92b73424dc6"}'
      labels:
        trueup.dev/installation: 8a2e47ae0dea
      name: by-hand
      namespace: $NAMESPACE
      ownerReferences:
      - apiVersion: example.com/v1
        blockOwnerDeletion: true
        controller: true
        kind: Widget
        name: w
        uid: $UID
- appliedBy: trueup.dev/widgets-8a2e47ae0dea
  object:
    apiVersion: v1
    data:
      text: one
    kind: ConfigMap
    metadata:
      annotations:
        trueup.dev/primary: widgets/$NAMESPACE/w
        trueup.dev/stamp: '{"v":1,"installation":"test-operator/pinned","object":"//ConfigMap/$NAMESPACE/referenced","primary":"example.com/Widget","uid":"$UID","dependent":"referenced","rank":0,"removal":"reference","hash":"7e13d92b73424dc6"}'
      labels:
        trueup.dev/installation: 8a2e47ae0dea
      name: referenced
      namespace: $NAMESPACE
      ownerReferences:
      - apiVersion: example.com/v1
        blockOwnerDeletion: true
        controller: true
        kind: Widget
        name: w
        uid: $UID
- appliedBy: trueup.dev/widgets-8a2e47ae0dea
  object:
    apiVersion: v1
    data:
      text: one
    kind: ConfigMap
    metadata:
      annotations:
        trueup.dev/primary: widgets/$NAMESPACE/w
        trueup.dev/stamp: '{"v":1,"installation":"test-operator/pinned","object":"//ConfigMap/$NAMESPACE/retained","primary":"example.com/Widget","uid":"$UID","dependent":"retained","rank":1,"removal":"never","hash":"0000000000000000"}'
      labels:
        trueup.dev/installation: 8a2e47ae0dea
      name: retained
      namespace: $NAMESPACE
- appliedBy: null
  object:
    apiVersion: v1
    data:
      finalizers_widgets_$NAMESPACE: '{"v":1}'
      kind_widgets___ConfigMap: '{"v":1,"controller":"widgets","cluster":"","apiVersion":"v1","kind":"ConfigMap","inScope":true,"namespaces":["$FAR"]}'
      kind_widgets___ServiceAccount: '{"v":1,"controller":"widgets","cluster":"","apiVersion":"v1","kind":"ServiceAccount","inScope":true}'
      kind_widgets__batch_Job: '{"v":1,"controller":"widgets","cluster":"","apiVersion":"batch/v1","kind":"Job","inScope":true}'
      kind_widgets__networking.k8s.io_NetworkPolicy: '{"v":1,"controller":"widgets","cluster":"","apiVersion":"networking.k8s.io/v1","kind":"NetworkPolicy","inScope":true}'
    kind: ConfigMap
    metadata:
      labels:
        trueup.dev/ledger: 8a2e47ae0dea
      name: test-operator-8a2e47ae0dea
      namespace: $NAMESPACE
- appliedBy: null
  object:
    apiVersion: v1
    data:
      record: '{"v":1,"externals":[{"dependent":"dns","identity":"one","uid":"$UID","key":"0123456789abcdef0123456789abcdef","id":"the-providers-id","since":1700000000,"rank":0,"retain":false}],"done":["$RUN"]}'
    kind: ConfigMap
    metadata:
      annotations:
        trueup.dev/primary: widgets/$NAMESPACE/w
      labels:
        trueup.dev/ledger: 8a2e47ae0dea
      name: test-operator-8a2e47ae0dea-$RECORD
      namespace: $NAMESPACE
- appliedBy: trueup.dev/widgets-8a2e47ae0dea
  object:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      annotations:
        trueup.dev/primary: widgets/$NAMESPACE/w
        trueup.dev/stamp: '{"v":1,"installation":"test-operator/pinned","object":"//ConfigMap/$FAR/far","primary":"example.com/Widget","uid":"$UID","dependent":"far","rank":0,"removal":"teardown","hash":"597f456d528b188b"}'
      labels:
        trueup.dev/installation: 8a2e47ae0dea
      name: far
      namespace: $FAR
- appliedBy: trueup.dev/widgets-8a2e47ae0dea
  object:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata:
      annotations:
        trueup.dev/primary: widgets/$NAMESPACE/w
        trueup.dev/stamp: '{"v":1,"installation":"test-operator/pinned","object":"/networking.k8s.io/NetworkPolicy/$NAMESPACE/policy","primary":"example.com/Widget","uid":"$UID","dependent":"policy","rank":0,"removal":"reference","hash":"f4ad1cd6b035ed28"}'
      labels:
        trueup.dev/installation: 8a2e47ae0dea
      name: policy
      namespace: $NAMESPACE
      ownerReferences:
      - apiVersion: example.com/v1
        blockOwnerDeletion: true
        controller: true
        kind: Widget
        name: w
        uid: $UID
    spec:
      ingress:
      - ports:
        - port: 80
          protocol: TCP
        - port: web
          protocol: TCP
      podSelector: {}
      policyTypes:
      - Ingress
- appliedBy: trueup.dev/widgets-8a2e47ae0dea
  object:
    apiVersion: v1
    automountServiceAccountToken: false
    kind: ServiceAccount
    metadata:
      annotations:
        trueup.dev/primary: widgets/$NAMESPACE/w
        trueup.dev/stamp: '{"v":1,"installation":"test-operator/pinned","object":"//ServiceAccount/$NAMESPACE/account","primary":"example.com/Widget","uid":"$UID","dependent":"account","rank":0,"removal":"reference","hash":"e0f92be26d3466cb"}'
      labels:
        trueup.dev/installation: 8a2e47ae0dea
      name: account
      namespace: $NAMESPACE
      ownerReferences:
      - apiVersion: example.com/v1
        blockOwnerDeletion: true
        controller: true
        kind: Widget
        name: w
        uid: $UID
