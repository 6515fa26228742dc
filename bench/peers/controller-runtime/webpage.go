package main

import (
	"context"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	appsac "k8s.io/client-go/applyconfigurations/apps/v1"
	coreac "k8s.io/client-go/applyconfigurations/core/v1"
	metaac "k8s.io/client-go/applyconfigurations/meta/v1"
	networkingac "k8s.io/client-go/applyconfigurations/networking/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const (
	image      = "nginx:1.29-alpine"
	htmlPath   = "/usr/share/nginx/html"
	themeIndex = "spec.theme"
)

type pages struct{ client.Client }

func servePages(ctx context.Context) (ctrl.Manager, error) {
	mgr, err := newManager(ctx,
		[]client.Object{&WebPage{}, &corev1.ConfigMap{}},
		[]client.Object{&appsv1.Deployment{}, &corev1.Service{}, &networkingv1.Ingress{}})
	if err != nil {
		return nil, err
	}
	themeOf := func(page client.Object) []string { return []string{page.(*WebPage).Spec.Theme} }
	if err := mgr.GetFieldIndexer().IndexField(ctx, &WebPage{}, themeIndex, themeOf); err != nil {
		return nil, err
	}
	r := pages{mgr.GetClient()}
	return mgr, ctrl.NewControllerManagedBy(mgr).
		For(&WebPage{}, builder.WithPredicates(predicate.GenerationChangedPredicate{})).
		Owns(&corev1.ConfigMap{}).
		Owns(&appsv1.Deployment{}).
		Owns(&corev1.Service{}).
		Owns(&networkingv1.Ingress{}).
		Watches(&corev1.ConfigMap{}, handler.EnqueueRequestsFromMapFunc(r.naming)).
		Complete(reconcile.AsReconciler(r.Client, r))
}

// naming finds the pages that name the theme.
func (r pages) naming(ctx context.Context, theme client.Object) []reconcile.Request {
	var found WebPageList
	// Mapping an event must not wait for our own writes to reach the cache.
	err := r.List(ctx, &found, client.InNamespace(theme.GetNamespace()),
		client.MatchingFields{themeIndex: theme.GetName()}, client.DisableReadYourWritesConsistency)
	if err != nil {
		ctrl.LoggerFrom(ctx).Error(err, "cannot look up the theme's pages")
	}
	requests := make([]reconcile.Request, len(found.Items))
	for i := range found.Items {
		requests[i].NamespacedName = client.ObjectKeyFromObject(&found.Items[i])
	}
	return requests
}

func (r pages) Reconcile(ctx context.Context, page *WebPage) (ctrl.Result, error) {
	if page.DeletionTimestamp != nil {
		return ctrl.Result{}, nil
	}
	if err := r.service(ctx, page); err != nil {
		return ctrl.Result{}, err
	}
	var theme corev1.ConfigMap
	if page.Spec.Theme != "" {
		err := r.Get(ctx, client.ObjectKey{Namespace: page.Namespace, Name: page.Spec.Theme}, &theme)
		if apierrors.IsNotFound(err) {
			return ctrl.Result{}, r.report(ctx, page, 0, false, "ThemeMissing")
		} else if err != nil {
			return ctrl.Result{}, err
		}
	}
	if err := r.html(ctx, page, theme.Data["style.css"]); err != nil {
		return ctrl.Result{}, err
	}
	server, err := r.server(ctx, page)
	if err != nil {
		return ctrl.Result{}, err
	}
	ready := server.Generation > 0 && server.Status.ObservedGeneration == server.Generation &&
		server.Status.ReadyReplicas == page.Spec.Replicas
	if err := r.ingress(ctx, page, ready); err != nil {
		return ctrl.Result{}, err
	}
	reason := "Progressing"
	if ready {
		reason = "Available"
	}
	return ctrl.Result{}, r.report(ctx, page, server.Status.ReadyReplicas, ready, reason)
}

func ownerOf(page *WebPage) *metaac.OwnerReferenceApplyConfiguration {
	return metaac.OwnerReference().WithAPIVersion(groupVersion.String()).WithKind("WebPage").
		WithName(page.Name).WithUID(page.UID).WithController(true)
}

func (r pages) html(ctx context.Context, page *WebPage, css string) error {
	key := client.ObjectKey{Namespace: page.Namespace, Name: page.Name + "-html"}
	data := map[string]string{"index.html": page.Spec.HTML, "style.css": css}
	var live corev1.ConfigMap
	return ensure(ctx, r, key, &live,
		func() bool { return metav1.IsControlledBy(&live, page) && maps.Equal(live.Data, data) },
		func() runtime.ApplyConfiguration {
			return coreac.ConfigMap(key.Name, key.Namespace).
				WithLabels(managed).WithOwnerReferences(ownerOf(page)).WithData(data)
		})
}

func (r pages) server(ctx context.Context, page *WebPage) (*appsv1.Deployment, error) {
	var live appsv1.Deployment
	return &live, ensure(ctx, r, client.ObjectKeyFromObject(page), &live,
		func() bool {
			return metav1.IsControlledBy(&live, page) && *live.Spec.Replicas == page.Spec.Replicas &&
				runsNginx(&live, page.Name+"-html", htmlPath)
		},
		func() runtime.ApplyConfiguration {
			return appsac.Deployment(page.Name, page.Namespace).WithLabels(managed).WithOwnerReferences(ownerOf(page)).
				WithSpec(nginx(page.Name, "html", page.Name+"-html", htmlPath).WithReplicas(page.Spec.Replicas))
		})
}

func nginx(app, volume, configMap, mountPath string) *appsac.DeploymentSpecApplyConfiguration {
	selector := map[string]string{"app": app}
	return appsac.DeploymentSpec().
		WithSelector(metaac.LabelSelector().WithMatchLabels(selector)).
		WithTemplate(coreac.PodTemplateSpec().WithLabels(selector).WithSpec(coreac.PodSpec().
			WithContainers(coreac.Container().WithName("nginx").WithImage(image).
				WithPorts(coreac.ContainerPort().WithContainerPort(80)).
				WithVolumeMounts(coreac.VolumeMount().WithName(volume).WithMountPath(mountPath))).
			WithVolumes(coreac.Volume().WithName(volume).
				WithConfigMap(coreac.ConfigMapVolumeSource().WithName(configMap)))))
}

func (r pages) service(ctx context.Context, page *WebPage) error {
	var live corev1.Service
	return ensure(ctx, r, client.ObjectKeyFromObject(page), &live,
		func() bool { return metav1.IsControlledBy(&live, page) && exposes(&live, page.Name) },
		func() runtime.ApplyConfiguration {
			return service(page.Name, page.Namespace).WithOwnerReferences(ownerOf(page))
		})
}

func service(app, namespace string) *coreac.ServiceApplyConfiguration {
	return coreac.Service(app, namespace).WithLabels(managed).WithSpec(coreac.ServiceSpec().
		WithSelector(map[string]string{"app": app}).WithPorts(coreac.ServicePort().WithPort(80)))
}

func exposes(live *corev1.Service, app string) bool {
	return live.Spec.Selector["app"] == app && len(live.Spec.Ports) == 1 && live.Spec.Ports[0].Port == 80
}

func (r pages) ingress(ctx context.Context, page *WebPage, serverReady bool) error {
	key := client.ObjectKeyFromObject(page)
	var live networkingv1.Ingress
	if !page.Spec.Exposed {
		if err := r.Get(ctx, key, &live); err != nil || !metav1.IsControlledBy(&live, page) {
			return client.IgnoreNotFound(err)
		}
		return client.IgnoreNotFound(r.Delete(ctx, &live))
	}
	if !serverReady {
		return nil
	}
	return ensure(ctx, r, key, &live,
		func() bool {
			backend := live.Spec.DefaultBackend
			return backend != nil && backend.Service != nil && backend.Service.Name == page.Name
		},
		func() runtime.ApplyConfiguration {
			return networkingac.Ingress(page.Name, page.Namespace).WithLabels(managed).WithOwnerReferences(ownerOf(page)).
				WithSpec(networkingac.IngressSpec().WithDefaultBackend(networkingac.IngressBackend().
					WithService(networkingac.IngressServiceBackend().WithName(page.Name).
						WithPort(networkingac.ServiceBackendPort().WithNumber(80)))))
		})
}

func (r pages) report(ctx context.Context, page *WebPage, replicas int32, ready bool, reason string) error {
	status := WebPageStatus{replicas, page.Generation, slices.Clone(page.Status.Conditions)}
	changed := page.Status.ReadyReplicas != replicas || page.Status.ObservedGeneration != page.Generation
	set := func(kind string, holds bool) {
		condition := metav1.Condition{
			Type: kind, Status: metav1.ConditionFalse, Reason: reason, ObservedGeneration: page.Generation,
		}
		if holds {
			condition.Status = metav1.ConditionTrue
		}
		changed = meta.SetStatusCondition(&status.Conditions, condition) || changed
	}
	set("Ready", ready)
	set("Reconciling", !ready)
	set("Stalled", false)
	if !changed {
		return nil
	}
	updated := page.clone()
	updated.Status = status
	return r.Status().Update(ctx, updated, client.FieldOwner(fieldManager))
}
