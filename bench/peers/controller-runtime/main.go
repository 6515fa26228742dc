// The benchmark's operators, written on controller-runtime. The first argument picks one.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/go-logr/logr"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

// All peers share the field manager and the label, so they can share a settled cluster.
const fieldManager = "peer"

var managed = labels.Set{"app.kubernetes.io/managed-by": fieldManager}

var applyOptions = []client.ApplyOption{client.FieldOwner(fieldManager), client.ForceOwnership}

func main() {
	ctrl.SetLogger(logr.FromSlogHandler(slog.NewTextHandler(os.Stderr, nil)))
	if err := run(ctrl.SetupSignalHandler(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	modes := map[string]func(context.Context) (ctrl.Manager, error){
		"cache": cachePods, "webpage": servePages, "aggregate": serveGateway,
	}
	if len(args) == 0 || modes[args[0]] == nil {
		return errors.New("name a mode: cache, webpage or aggregate")
	}
	mgr, err := modes[args[0]](ctx)
	if err != nil {
		return err
	}
	return mgr.Start(ctx)
}

// newManager watches the given kinds, those in `ours` by our label, and prints "synced" once they have.
func newManager(ctx context.Context, all, ours []client.Object) (ctrl.Manager, error) {
	scheme := runtime.NewScheme()
	if err := clientgoscheme.AddToScheme(scheme); err != nil {
		return nil, err
	}
	addWebPage(scheme)
	rest, err := ctrl.GetConfig() // No client rate limit is the default.
	if err != nil {
		return nil, err
	}
	rest.DisableCompression = true
	filtered := map[client.Object]cache.ByObject{}
	for _, kind := range ours {
		filtered[kind] = cache.ByObject{Label: managed.AsSelector()}
	}
	mgr, err := ctrl.NewManager(rest, ctrl.Options{
		Scheme:     scheme,
		Metrics:    metricsserver.Options{BindAddress: "0"},
		Controller: config.Controller{MaxConcurrentReconciles: 16},
		Client:     client.Options{Cache: &client.CacheOptions{EnableReadYourWritesConsistency: new(true)}},
		Cache: cache.Options{
			DefaultTransform:             cache.TransformStripManagedFields(),
			DefaultUnsafeDisableDeepCopy: new(true),
			ByObject:                     filtered,
		},
	})
	if err != nil {
		return nil, err
	}
	for _, kind := range append(all, ours...) {
		if _, err := mgr.GetCache().GetInformer(ctx, kind); err != nil {
			return nil, err
		}
	}
	return mgr, mgr.Add(manager.RunnableFunc(func(context.Context) error {
		_, err := fmt.Println("synced")
		return err
	}))
}

func cachePods(ctx context.Context) (ctrl.Manager, error) {
	mgr, err := newManager(ctx, []client.Object{&corev1.Pod{}}, nil)
	if err != nil {
		return nil, err
	}
	return mgr, mgr.Add(manager.RunnableFunc(func(ctx context.Context) error {
		var marker corev1.Pod
		if err := mgr.GetCache().Get(ctx, client.ObjectKey{Namespace: "default", Name: "marker"}, &marker); err != nil {
			return err
		}
		_, err := fmt.Println("saw", marker.ResourceVersion)
		return err
	}))
}

// ensure applies the desired object unless the cached one is current, and leaves the cached one in `live`.
func ensure(
	ctx context.Context, c client.Client, key client.ObjectKey, live client.Object,
	current func() bool, desired func() runtime.ApplyConfiguration,
) error {
	err := c.Get(ctx, key, live)
	if client.IgnoreNotFound(err) != nil || (err == nil && current()) {
		return err
	}
	return c.Apply(ctx, desired(), applyOptions...)
}

// runsNginx tells whether the Deployment still has one nginx container that mounts the ConfigMap.
func runsNginx(server *appsv1.Deployment, configMap, mountPath string) bool {
	pod := &server.Spec.Template.Spec
	if len(pod.Containers) != 1 || len(pod.Volumes) != 1 {
		return false
	}
	nginx, source := &pod.Containers[0], pod.Volumes[0].ConfigMap
	return nginx.Image == image &&
		len(nginx.Ports) == 1 && nginx.Ports[0].ContainerPort == 80 &&
		len(nginx.VolumeMounts) == 1 && nginx.VolumeMounts[0].MountPath == mountPath &&
		source != nil && source.Name == configMap
}
