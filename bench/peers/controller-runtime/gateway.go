package main

import (
	"context"

	ctrl "sigs.k8s.io/controller-runtime"
)

func serveGateway(ctx context.Context) (ctrl.Manager, error) { return newManager(ctx, nil, nil) }
