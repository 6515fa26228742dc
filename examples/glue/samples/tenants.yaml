# A Glue: one ConfigMap for each tenant that the ConfigMap `tenants` lists, written with the rights of an account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tenants
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tenants
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tenants
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tenants}
subjects:
  - {kind: ServiceAccount, name: tenants}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tenants
data:
  names: ada,grace
---
apiVersion: glue.trueup.dev/v1alpha1
kind: Glue
metadata:
  name: tenants
spec:
  serviceAccountName: tenants
  related:
    - {name: tenants, apiVersion: v1, kind: ConfigMap, resourceName: tenants}
  children:
    - name: settings
      forEach: ${tenants.data.names.split(',')}
      resource:
        apiVersion: v1
        kind: ConfigMap
        metadata:
          name: tenant-${item}
        data:
          port: ${string(8000 + index)}
