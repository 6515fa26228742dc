package main

import (
	"context"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	appsac "k8s.io/client-go/applyconfigurations/apps/v1"
	coreac "k8s.io/client-go/applyconfigurations/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
)

const (
	classIndex = "spec.ingressClassName"
	confPath   = "/etc/nginx"
)

var gatewayKey = client.ObjectKey{Namespace: "default", Name: "gateway"}

var escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// gateway renders the Ingresses of our class into one configuration.
type gateway struct{ client.Client }

func serveGateway(ctx context.Context) (ctrl.Manager, error) {
	all := []client.Object{&networkingv1.Ingress{}, &corev1.Service{}}
	ours := []client.Object{&corev1.ConfigMap{}, &appsv1.Deployment{}}
	mgr, err := newManager(ctx, all, ours)
	if err != nil {
		return nil, err
	}
	classOf := func(ingress client.Object) []string {
		if class := ingress.(*networkingv1.Ingress).Spec.IngressClassName; class != nil {
			return []string{*class}
		}
		return nil
	}
	if err := mgr.GetFieldIndexer().IndexField(ctx, &networkingv1.Ingress{}, classIndex, classOf); err != nil {
		return nil, err
	}
	wake := handler.EnqueueRequestsFromMapFunc(func(context.Context, client.Object) []ctrl.Request {
		return []ctrl.Request{{NamespacedName: gatewayKey}}
	})
	controller := ctrl.NewControllerManagedBy(mgr).Named("gateway")
	for _, kind := range slices.Concat(all, ours) {
		controller = controller.Watches(kind, wake)
	}
	return mgr, controller.Complete(gateway{mgr.GetClient()})
}

func (r gateway) Reconcile(ctx context.Context, _ ctrl.Request) (ctrl.Result, error) {
	var ingresses networkingv1.IngressList
	if err := r.List(ctx, &ingresses, client.MatchingFields{classIndex: "trueup"}); err != nil {
		return ctrl.Result{}, err
	}
	conf, err := r.render(ctx, ingresses.Items)
	if err == nil {
		err = r.serve(ctx, conf)
	}
	if err == nil {
		err = r.publish(ctx, ingresses.Items)
	}
	return ctrl.Result{}, err
}

func (r gateway) render(ctx context.Context, ingresses []networkingv1.Ingress) (string, error) {
	addresses := map[client.ObjectKey]string{}
	hosts := map[string][]byte{}
	for i := range ingresses {
		for _, rule := range ingresses[i].Spec.Rules {
			if rule.HTTP == nil {
				continue
			}
			for _, entry := range rule.HTTP.Paths {
				backend := entry.Backend.Service
				if backend == nil {
					continue
				}
				key := client.ObjectKey{Namespace: ingresses[i].Namespace, Name: backend.Name}
				if _, known := addresses[key]; !known {
					var service corev1.Service
					if err := r.Get(ctx, key, &service); client.IgnoreNotFound(err) != nil {
						return "", err
					}
					addresses[key] = service.Spec.ClusterIP
				}
				if addresses[key] != "" {
					hosts[rule.Host] = fmt.Appendf(hosts[rule.Host],
						"  location = \"%s\" { proxy_pass http://%s:%d; }\n  location \"%[1]s/\" { proxy_pass http://%s:%d; }\n",
						escaper.Replace(entry.Path), addresses[key], backend.Port.Number)
				}
			}
		}
	}
	var conf strings.Builder
	conf.WriteString("events {}\nhttp {\n")
	for _, host := range slices.Sorted(maps.Keys(hosts)) {
		fmt.Fprintf(&conf, "server {\n  listen 80;\n  server_name \"%s\";\n  location / { return 404; }\n%s}\n",
			host, hosts[host])
	}
	conf.WriteString("}\n")
	return conf.String(), nil
}

func (r gateway) serve(ctx context.Context, conf string) error {
	name, namespace := gatewayKey.Name, gatewayKey.Namespace
	var stored corev1.ConfigMap
	err := ensure(ctx, r, gatewayKey, &stored,
		func() bool { return stored.Data["nginx.conf"] == conf },
		func() runtime.ApplyConfiguration {
			return coreac.ConfigMap(name, namespace).WithLabels(managed).WithData(map[string]string{"nginx.conf": conf})
		})
	if err != nil {
		return err
	}
	hash := strconv.FormatUint(uint64(crc32.ChecksumIEEE([]byte(conf))), 16)
	var server appsv1.Deployment
	return ensure(ctx, r, gatewayKey, &server,
		func() bool {
			return runsNginx(&server, name, confPath) && server.Spec.Template.Annotations["conf"] == hash
		},
		func() runtime.ApplyConfiguration {
			spec := nginx(name, "conf", name, confPath)
			spec.Template.WithAnnotations(map[string]string{"conf": hash})
			return appsac.Deployment(name, namespace).WithLabels(managed).WithSpec(spec)
		})
}

func (r gateway) publish(ctx context.Context, ingresses []networkingv1.Ingress) error {
	var live corev1.Service
	err := ensure(ctx, r, gatewayKey, &live,
		func() bool { return exposes(&live, gatewayKey.Name) },
		func() runtime.ApplyConfiguration { return service(gatewayKey.Name, gatewayKey.Namespace) })
	address := live.Spec.ClusterIP
	if err != nil || address == "" { // A new Service's event brings another pass.
		return err
	}
	status := fmt.Appendf(nil, `{"status":{"loadBalancer":{"ingress":[{"ip":%q}]}}}`, address)
	var group errgroup.Group
	group.SetLimit(16)
	for i := range ingresses {
		if published := ingresses[i].Status.LoadBalancer.Ingress; len(published) != 1 || published[0].IP != address {
			group.Go(func() error {
				return r.Status().Patch(ctx, ingresses[i].DeepCopy(), client.RawPatch(types.MergePatchType, status))
			})
		}
	}
	return group.Wait()
}
