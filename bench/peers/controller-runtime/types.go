package main

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var groupVersion = schema.GroupVersion{Group: "example.com", Version: "v1"}

func addWebPage(scheme *runtime.Scheme) {
	scheme.AddKnownTypes(groupVersion, &WebPage{}, &WebPageList{})
	metav1.AddToGroupVersion(scheme, groupVersion)
}

// WebPage is a page of HTML, served by nginx.
type WebPage struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`
	Spec              WebPageSpec   `json:"spec"`
	Status            WebPageStatus `json:"status,omitzero"`
}

// WebPageSpec is what the page's author asks for.
type WebPageSpec struct {
	HTML     string `json:"html"`
	Replicas int32  `json:"replicas"`
	Theme    string `json:"theme,omitempty"`
	Exposed  bool   `json:"exposed"`
}

// WebPageStatus is what the operator reports.
type WebPageStatus struct {
	ReadyReplicas      int32              `json:"readyReplicas"`
	ObservedGeneration int64              `json:"observedGeneration"`
	Conditions         []metav1.Condition `json:"conditions,omitempty"`
}

// WebPageList is a list of pages.
type WebPageList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`
	Items           []WebPage `json:"items"`
}

func (in *WebPage) clone() *WebPage {
	out := *in
	in.DeepCopyInto(&out.ObjectMeta)
	out.Status.Conditions = slices.Clone(in.Status.Conditions)
	return &out
}

// DeepCopyObject implements runtime.Object.
func (in *WebPage) DeepCopyObject() runtime.Object { return in.clone() }

// DeepCopyObject implements runtime.Object.
func (in *WebPageList) DeepCopyObject() runtime.Object {
	out := &WebPageList{TypeMeta: in.TypeMeta, ListMeta: *in.DeepCopy(), Items: make([]WebPage, len(in.Items))}
	for i := range in.Items {
		out.Items[i] = *in.Items[i].clone()
	}
	return out
}
