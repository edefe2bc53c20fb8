"""Judging detections: metrics, COCO results files, pictures and charts."""
